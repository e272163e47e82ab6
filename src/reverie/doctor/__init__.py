"""Says what is wrong with a run, from its records alone, and whether the installation works."""

from reverie.doctor.examination import diagnose
from reverie.doctor.verdicts import Finding

__all__ = ["Finding", "diagnose"]
