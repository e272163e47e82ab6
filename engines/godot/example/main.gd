# Eight runners, each in an arena of its own, look for a coin among rocks.
extends Node2D

const Arena = preload("res://example/arena.gd")
const ARENAS = 8
const COLUMNS = 4

var _arenas = []


func _ready():
	$Bridge.behaviours = {
		"runner": {
			"agents": ARENAS,
			"observations": {"senses": {"shape": [Arena.SENSES]}},
			"continuous": 2,
			"discrete": [2],
		}
	}
	$Bridge.world_reset.connect(_on_world_reset)
	$Bridge.closed.connect(get_tree().quit)
	for index in ARENAS:
		var arena = Arena.new()
		arena.bridge = $Bridge
		arena.position = (Vector2(index % COLUMNS, floor(index / float(COLUMNS))) + Vector2(0.5, 0.5)) * 310
		add_child(arena)
		_arenas.append(arena)


func _on_world_reset(reset):
	var seeds = RandomNumberGenerator.new()
	seeds.seed = reset["seed"]
	for arena in _arenas:
		var own = reset.duplicate()
		own["seed"] = seeds.randi()
		arena.begin_episode(own)
