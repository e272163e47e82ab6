"""From runs and tables of scores to comparisons with confidence intervals."""
