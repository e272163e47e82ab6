# One runner and its level. The level takes a random number of frames to build, and until it
# stands the runner asks for nothing.
extends Node2D

enum Phase { WAITING, BUILDING, PLAYING }

const RAYS = 8
const SENSES = RAYS + 3
const RADIUS = 130.0
const RAY_LENGTH = 50.0
const SPEED = 180.0
const DASH_FACTOR = 2.5
const DASH_REST = 5
const FRAMES_A_DECISION = 4
const MOST_DECISIONS = 50
const REACH = 18.0
const ROCK_RADIUS = 16.0
const RUNNER_RADIUS = 7.0

var bridge

var _phase = Phase.WAITING
var _random = RandomNumberGenerator.new()
var _runner = CharacterBody2D.new()
var _rocks = []
var _rocks_wanted = 0
var _coin = Vector2()
var _velocity = Vector2()
var _frames = 0
var _rest = 0
var _reward = 0.0


func _ready():
	# Seen from above, there is no floor.
	_runner.motion_mode = CharacterBody2D.MOTION_MODE_FLOATING
	_runner.add_child(_disc(RUNNER_RADIUS))
	add_child(_runner)


func begin_episode(reset):
	_random.seed = reset["seed"]
	for rock in _rocks:
		rock.queue_free()
	_rocks = []
	_rocks_wanted = int(reset["parameters"].get("rocks", 4))
	_runner.position = _somewhere()
	_coin = _somewhere()
	while _coin.distance_to(_runner.position) < RADIUS / 2:
		_coin = _somewhere()
	_velocity = Vector2()
	_frames = 0
	_rest = 0
	_reward = 0.0
	_phase = Phase.BUILDING


func apply_action(continuous, discrete):
	var dashes = discrete[0] == 1
	_rest = DASH_REST if dashes else max(_rest - 1, 0)
	_velocity = Vector2(continuous[0], continuous[1]).limit_length(1.0) * SPEED
	if dashes:
		_velocity *= DASH_FACTOR


func _physics_process(_delta):
	if _phase == Phase.BUILDING:
		_build_a_little()
	elif _phase == Phase.PLAYING:
		_play()
	queue_redraw()


# One try a frame, which fails if the rock would cover something.
func _build_a_little():
	if len(_rocks) >= _rocks_wanted:
		# Runners that ask on the same frames share a message, which is several times faster.
		if Engine.get_physics_frames() % FRAMES_A_DECISION == 0:
			_phase = Phase.PLAYING
			_ask()
		return
	var place = _somewhere()
	var room = ROCK_RADIUS + REACH
	if _random.randf() < 0.5 or min(place.distance_to(_coin), place.distance_to(_runner.position)) < room:
		return
	var rock = StaticBody2D.new()
	rock.position = place
	rock.add_child(_disc(ROCK_RADIUS))
	add_child(rock)
	_rocks.append(rock)


func _play():
	var before = _runner.position.distance_to(_coin)
	_runner.velocity = _velocity
	_runner.move_and_slide()
	_runner.position = _runner.position.limit_length(RADIUS)
	var distance = _runner.position.distance_to(_coin)
	_reward += (before - distance) / RADIUS - 0.005
	_frames += 1
	if distance < REACH:
		_reward += 1.0
		_end(true)
	elif _frames >= MOST_DECISIONS * FRAMES_A_DECISION:
		_end(false)
	elif _frames % FRAMES_A_DECISION == 0:
		_ask()


func _ask():
	bridge.request_decision(self, "runner", _observe(), _reward, [true, _rest == 0])
	_reward = 0.0


func _end(success):
	bridge.end_episode(self, "runner", _observe(), _reward, not success, {"success": success})
	_phase = Phase.WAITING


func _observe():
	var to_coin = (_coin - _runner.position) / RADIUS
	var senses = [to_coin.x, to_coin.y, float(_rest) / DASH_REST]
	var start = _runner.global_position
	for index in RAYS:
		var end = start + Vector2(RAY_LENGTH, 0).rotated(TAU * index / RAYS)
		var ray = PhysicsRayQueryParameters2D.create(start, end)
		ray.exclude = [_runner.get_rid()]
		var hit = get_world_2d().direct_space_state.intersect_ray(ray)
		senses.append(1.0 - start.distance_to(hit.position) / RAY_LENGTH if hit else 0.0)
	return {"senses": senses}


func _somewhere():
	return Vector2(RADIUS * sqrt(_random.randf()), 0).rotated(TAU * _random.randf())


func _disc(radius):
	var disc = CollisionShape2D.new()
	disc.shape = CircleShape2D.new()
	disc.shape.radius = radius
	return disc


func _draw():
	draw_circle(Vector2(), RADIUS + RUNNER_RADIUS, Color.DARK_OLIVE_GREEN)
	for rock in _rocks:
		draw_circle(rock.position, ROCK_RADIUS, Color.GRAY)
	if _phase == Phase.PLAYING:
		draw_circle(_coin, REACH - RUNNER_RADIUS, Color.GOLD)
		draw_circle(_runner.position, RUNNER_RADIUS, Color.WHITE)
