# Four duels. Each fighter sees on which side the other is open, and a strike there earns a point.
extends Node

var bridge = preload("res://addons/reverie/reverie_bridge.gd").new()
var fighters = []


class Fighter:
	var seat = 0
	var opening = 0
	var points = null

	func begin_episode(reset):
		opening = int(reset["seed"]) % 2
		points = null

	func apply_action(_continuous, discrete):
		points = int(discrete[0] == opening)


func _ready():
	bridge.behaviours = {
		"fighter": {"agents": 8, "players": 2, "observations": {"seen": {"shape": [2]}}, "discrete": [3]}
	}
	for seat in range(8):
		fighters.append(Fighter.new())
		fighters[seat].seat = seat
	bridge.world_reset.connect(start)
	add_child(bridge)


func start(reset):
	for fighter in fighters:
		fighter.begin_episode(reset)


func _physics_process(_delta):
	for fighter in fighters:
		var seen = {"seen": [fighter.opening, fighter.seat % 2]}
		if fighter.points == null:
			bridge.request_decision(fighter, "fighter", seen, 0)
		else:
			bridge.end_episode(fighter, "fighter", seen, fighter.points - fighters[fighter.seat ^ 1].points)
