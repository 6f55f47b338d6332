"""Version 1 of the protocol. `make proto` generates the code from the .proto files."""
