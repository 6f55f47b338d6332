"""The web UI that shows the link live: `hana-client web`."""
