"""Intrinsic rewards: bonuses for what is new, which a flow adds to what an agent learns from."""

BONUSES = {
    "none": None,
    "pseudo-counts": "reverie.explore.intrinsic.episodic:PseudoCounts",
    "rnd": "reverie.explore.intrinsic.prediction:RND",
    "icm": "reverie.explore.intrinsic.prediction:ICM",
    "girm": "reverie.explore.intrinsic.prediction:GIRM",
    "ride": "reverie.explore.intrinsic.episodic:RIDE",
    "ngu": "reverie.explore.intrinsic.episodic:NGU",
    "re3": "reverie.explore.intrinsic.entropy:RE3",
    "rise": "reverie.explore.intrinsic.entropy:RISE",
    "revd": "reverie.explore.intrinsic.entropy:REVD",
    "e3b": "reverie.explore.intrinsic.episodic:E3B",
}
