# An agent that asks for a decision before and after its episode ends, in one frame.
extends Node

var bridge = preload("res://addons/reverie/reverie_bridge.gd").new()
var level = 0
var moves = 0


func _ready():
	bridge.behaviours = {"mover": {"agents": 1, "observations": {"at": {"shape": [3]}}, "discrete": [1]}}
	bridge.world_reset.connect(begin_episode)
	add_child(bridge)


func begin_episode(_reset):
	level += 1
	moves = 0


func apply_action(_continuous, discrete):
	match discrete[0]:
		0:
			moves += 1


func _physics_process(_delta):
	var seen = {"at": [level, moves, 3.4e-7]}
	bridge.request_decision(self, "mover", seen, 1)
	if moves == 2:
		bridge.end_episode(self, "mover", seen, 10)
		bridge.request_decision(self, "mover", seen, 0)
