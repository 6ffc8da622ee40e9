"""The `moe-ops` command."""
