"""A trained policy as a file that needs no Reverie, and as an entry of a hub."""
