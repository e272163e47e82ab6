"""Answers to questions, from the manual and, if the user names one, a language model."""
