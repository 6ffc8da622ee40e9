"""One module for each operator: its schema, argument checks, fake and gradient."""
