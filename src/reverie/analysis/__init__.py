"""From runs and tables of scores to comparisons with honest intervals."""
