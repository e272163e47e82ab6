# Connects a game in Godot 4.1 or later to Reverie's bridge. Add it to the scene, and declare the
# behaviours.
#
# An agent is any object with the methods apply_action(continuous, discrete) and
# begin_episode(reset), where reset has seed, mode and parameters. If its behaviour declares
# several players, it also has the number seat.
class_name ReverieBridge
extends Node

signal world_reset(reset)
signal closed

const PROTOCOL = 1
const RETRY_MSEC = 200
const KEEP_ALIVE_MSEC = 1000

@export var host = "127.0.0.1"
@export var port = 11008

var behaviours = {}

var _peer = StreamPeerTCP.new()
var _is_playing = false
var _is_closed = false
var _agents = {}
var _reports = {}
var _left = []
var _last_sent = -RETRY_MSEC
var _ticks_per_second = Engine.physics_ticks_per_second


func _ready():
	# After the agents, so that a frame's reports travel together.
	process_physics_priority = 1000
	process_mode = PROCESS_MODE_ALWAYS
	for argument in OS.get_cmdline_args() + OS.get_cmdline_user_args():
		if argument.begins_with("--reverie-port="):
			port = int(argument.split("=")[1])


# The reward is all that the agent has earned since its previous report.
func request_decision(agent, behaviour, observation, reward, mask = []):
	_report(agent, behaviour, observation, reward, {"mask": mask})


func end_episode(agent, behaviour, observation, reward, truncated = false, info = {}):
	var end = "truncated" if truncated else "terminated"
	_report(agent, behaviour, observation, reward, {"end": end, "info": info})


# For an agent that goes away in mid-episode.
func leave(agent):
	var id = str(agent.get_instance_id())
	if not _is_playing or _is_done(id):
		return
	_reports.erase(id)
	_left.append(id)


# Until the reply has come, such an agent still shows its old episode.
func _is_done(id):
	return id in _left or _reports.get(id, {}).has("end")


func _report(agent, behaviour, observation, reward, report):
	var id = str(agent.get_instance_id())
	if not _is_playing or _is_done(id):
		return
	report["id"] = id
	report["behaviour"] = behaviour
	if behaviours.get(behaviour, {}).get("players", 1) > 1:
		report["seat"] = agent.seat
	# It takes the place of an earlier request in this frame.
	report["reward"] = reward + _reports.get(id, {}).get("reward", 0)
	report["observation"] = {}
	for key in observation:
		var values = observation[key]
		var is_bytes = typeof(values) == TYPE_PACKED_BYTE_ARRAY
		report["observation"][key] = Marshalls.raw_to_base64(values) if is_bytes else values
	_agents[id] = agent
	_reports[id] = report


func _physics_process(_delta):
	if _is_closed:
		return
	if not _is_playing:
		_connect_and_greet()
	elif _reports or _left:
		var step = {"type": "step", "agents": _reports.values(), "left": _left}
		_reports = {}
		_left = []
		_exchange(step)
	elif Time.get_ticks_msec() - _last_sent > KEEP_ALIVE_MSEC:
		_exchange({"type": "step"})


func _connect_and_greet():
	_peer.poll()
	var status = _peer.get_status()
	if status == StreamPeerTCP.STATUS_CONNECTED:
		_peer.set_no_delay(true)
		var token = OS.get_environment("REVERIE_BRIDGE_TOKEN")
		_exchange({"type": "hello", "protocol": PROTOCOL, "token": token, "behaviours": behaviours})
	elif status != StreamPeerTCP.STATUS_CONNECTING and Time.get_ticks_msec() - _last_sent > RETRY_MSEC:
		_last_sent = Time.get_ticks_msec()
		_peer.disconnect_from_host()
		_peer.connect_to_host(host, port)
	else:
		OS.delay_msec(1)


# The game stands still until the reply comes.
func _exchange(message):
	_peer.put_utf8_string(JSON.stringify(message, "", false, true))
	var reply = _receive()
	_last_sent = Time.get_ticks_msec()
	var agents = _agents
	_agents = {}
	match reply["type"]:
		"reset":
			_is_playing = true
			reply["seed"] = int(reply["seed"])
			_set_speed(reply["time_scale"])
			world_reset.emit(reply)
		"actions":
			for reset in reply["resets"]:
				reset["seed"] = int(reset["seed"])
				if is_instance_valid(agents[reset["id"]]):
					agents[reset["id"]].begin_episode(reset)
			for action in reply["actions"]:
				if is_instance_valid(agents[action["id"]]):
					agents[action["id"]].apply_action(action["continuous"], _whole(action["discrete"]))
		_:
			_hang_up(reply)


# JSON gives floats, which `match` takes for other values.
func _whole(numbers):
	var whole = []
	for number in numbers:
		whole.append(int(number))
	return whole


func _receive():
	var header = _peer.get_data(4)
	if header[0] != OK:
		return {"type": "lost"}
	var body = _peer.get_data(header[1].decode_u32(0))
	if body[0] != OK:
		return {"type": "lost"}
	return JSON.parse_string(body[1].get_string_from_utf8())


# A lost connection is tried again. After a close or an error, that would be of no use.
func _hang_up(reply):
	_peer.disconnect_from_host()
	_is_playing = false
	_set_speed(1.0)
	if reply["type"] == "error":
		printerr("Reverie dropped this game: ", reply["message"])
	if reply["type"] != "lost":
		_is_closed = true
		closed.emit()


# Both are raised, so that the physics keeps its step.
func _set_speed(time_scale):
	Engine.physics_ticks_per_second = int(max(round(_ticks_per_second * time_scale), 1))
	Engine.time_scale = float(Engine.physics_ticks_per_second) / _ticks_per_second
	Engine.max_physics_steps_per_frame = int(max(8 * time_scale, 8))
