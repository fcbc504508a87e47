"""The `vendorfuse` command: `main` lists the subcommands, each a module with `add_arguments` and `run`."""
