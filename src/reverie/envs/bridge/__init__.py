"""A socket through which game engines lend their agents as slots. docs/bridge.md has the protocol."""
