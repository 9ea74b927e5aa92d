"""One module for each subcommand. Only these chain the stages."""
