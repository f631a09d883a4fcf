"""Images in a prompt: where they lie, encoding them, and handing them to passes."""
