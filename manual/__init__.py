"""What makes the manual: the reference pages that come from the code, and the hook for MkDocs."""
