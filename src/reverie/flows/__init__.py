"""The one interaction loop, and the ways of alternating it with learning."""

FLOWS = {
    "auto": None,
    "on-policy": "reverie.flows.on_policy:OnPolicy",
    "off-policy": "reverie.flows.off_policy:OffPolicy",
    "distributed": "reverie.flows.distributed:Distributed",
    "dyna": "reverie.flows.dyna:DynaFlow",
    "on-policy-dyna": "reverie.flows.on_policy_dyna:OnPolicyDynaFlow",
    "offline": "reverie.flows.offline:Offline",
    "planning": "reverie.flows.model_flow:PlanningFlow",
}
