"""The one interaction loop, and the ways of alternating it with learning."""

FLOWS = {
    "auto": None,
    "on-policy": "reverie.flows.on_policy:OnPolicy",
    "off-policy": "reverie.flows.off_policy:OffPolicy",
    "distributed": "reverie.flows.distributed:Distributed",
    "dyna": "reverie.flows.model_flow:DynaFlow",
    "on-policy-dyna": "reverie.flows.model_flow:OnPolicyDynaFlow",
    "offline": "reverie.flows.offline:Offline",
    "world-model": "reverie.flows.world_model:WorldModelFlow",
    "planning": "reverie.flows.model_flow:PlanningFlow",
}
