"""Observations that reach the networks far larger or smaller than 1."""

from reverie.analysis.text import number
from reverie.core.imports import is_import_path, is_placeholder
from reverie.doctor.advice import Advice
from reverie.doctor.records import Records
from reverie.doctor.verdicts import Finding, NotApplicable, NotChecked, Passed, Verdict

LARGEST_INPUT = 100
SMALLEST_INPUT = 0.01
FEWEST_ROWS = 4
IMAGES = "Or declare the bounds that the images really have."


def badly_scaled_observations(run: Records) -> Verdict:
    if run.has("planner"):
        raise NotApplicable("A planner's model does its own scaling.")
    sizes = run.needed("input_size")
    # A run settles this option only if it has images.
    has_images = run.setting("image_layout") != "auto"
    is_standardised = run.setting("normalize_obs") and not has_images
    largest = max(sizes.values)
    if sizes.recent.median > LARGEST_INPUT:
        fault = "large"
        evidence = f"The networks get numbers as large as {number(sizes.recent.median)} {sizes.recent.span}."
    elif 0 < largest < SMALLEST_INPUT and not is_standardised:
        run.needed("input_size", FEWEST_ROWS)
        fault = "small"
        evidence = f"The networks get no number larger than {number(largest)} {sizes.span}."
    else:
        return Passed(f"The networks get numbers as large as {number(sizes.recent.median)}.")
    encoder = run.setting("encoder")
    if is_import_path(encoder) or is_placeholder(encoder):
        raise NotChecked(f"{evidence} The encoder is your own, and may scale them.")
    advice = Advice(run)
    advice.set("normalize_obs", True, "standardise each number by its running mean and deviation")
    if has_images:
        advice.set("scale_images", True, "divide images by their real brightness")
    return Finding(
        "badly-scaled-observations",
        f"The observations are far too {fault} for the networks.",
        f"{evidence} They learn best from numbers near 1.",
        advice.text(IMAGES if has_images else "Scaling them in the env works too."),
    )
