"""Moving policies between machines, and what ships with the package: a few policies, and recorded scores."""
