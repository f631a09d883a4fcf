"""Images in a chat: reading their files, and making their part of a prompt."""
