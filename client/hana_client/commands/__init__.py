"""The subcommands of `hana-client`."""
