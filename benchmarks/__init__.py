"""Side-by-side measurements. Run them with `make benchmark`, on a machine that is otherwise idle."""
