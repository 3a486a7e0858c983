"""The `Runtime` interface, its back ends, and the choice between them."""
