"""The `offload` command. A verb imports torch only when it runs, so that --help is quick."""
