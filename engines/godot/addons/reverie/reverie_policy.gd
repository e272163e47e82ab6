# Plays a policy that `reverie export RUN --out policy.json` wrote. It runs in Godot 3 and 4.
#
#     var policy = preload("res://addons/reverie/reverie_policy.gd").new()
#     policy.setup(JSON.parse_string(FileAccess.get_file_as_string("res://policy.json")))
#     var action = policy.act([0.1, -0.4, 0.0])

const VERSION = 2

var _policy = {}


func setup(parsed):
	if typeof(parsed) != TYPE_DICTIONARY or parsed.get("format") != "reverie-mlp" or int(parsed.get("version", VERSION + 1)) > VERSION:
		push_error("Reverie: this is not a policy of version %d or earlier." % VERSION)
		return false
	_policy = parsed
	return true


# An observation is a number, an array, or a dictionary of those, and so is the action. Arrays are flat.
# The mask has a 0 or 1 for each choice, and two for each bit. One in the observation need not be given.
# It returns null for a wrong observation, or without the mask that the policy was trained with.
func act(observation, mask = null):
	var values = []
	for input in _policy["inputs"]:
		var given = _flatten(_at(observation, input["path"]))
		var wanted = input["offsets" if input["kind"] == "choices" else "mean"].size()
		if given.size() != wanted:
			push_error("Reverie: the observation %s has %d numbers, not %d." % [input["path"], given.size(), wanted])
			return null
		values += _one_hot(input, given) if input["kind"] == "choices" else _standardised(input, given)
	for layer in _policy["layers"]:
		values = _through(layer, values)
	if mask == null and _policy.has("mask"):
		if typeof(_policy["mask"]) != TYPE_ARRAY:
			push_error("Reverie: this policy was trained with action masks. Give it one, or [] to allow everything.")
			return null
		mask = _observed_mask(observation)
	return _action(values, mask)


# Of a stack of frames, the newest has it.
func _observed_mask(observation):
	var mask = []
	for leaf in _policy["mask"]:
		var given = _flatten(_at(observation, leaf["path"]))
		for index in range(given.size() - int(leaf["size"]), given.size()):
			mask.append(given[index])
	return mask


func _at(observation, path):
	for key in path:
		observation = observation.get(key, []) if typeof(observation) == TYPE_DICTIONARY else observation[int(key)]
	return observation


func _flatten(value):
	if typeof(value) in [TYPE_BOOL, TYPE_INT, typeof(0.5)]:
		return [float(value)]
	if typeof(value) == TYPE_VECTOR2:
		return [value.x, value.y]
	if typeof(value) == TYPE_VECTOR3:
		return [value.x, value.y, value.z]
	var flat = []
	for item in value:
		flat += _flatten(item)
	return flat


func _one_hot(input, given):
	var values = []
	for _index in range(int(input["size"])):
		values.append(0.0)
	for index in range(given.size()):
		values[int(given[index] + input["offsets"][index])] = 1.0
	return values


func _standardised(input, given):
	var values = []
	for index in range(given.size()):
		var value = (given[index] - input["mean"][index]) * input["scale"][index]
		values.append(clamp(value, -input["limit"], input["limit"]))
	return values


func _through(layer, inputs):
	var outputs = layer["bias"].duplicate()
	for row in range(outputs.size()):
		var weights = layer["weights"][row]
		var total = outputs[row]
		for column in range(inputs.size()):
			total += weights[column] * inputs[column]
		outputs[row] = total
	if layer["layer_norm"]:
		_normalise(outputs)
	for row in range(outputs.size()):
		outputs[row] = _activated(layer["activation"], outputs[row])
	return outputs


func _normalise(values):
	var mean = 0.0
	var variance = 0.0
	for value in values:
		mean += value / values.size()
	for value in values:
		variance += (value - mean) * (value - mean) / values.size()
	for index in range(values.size()):
		values[index] = (values[index] - mean) / sqrt(variance + 0.00001)


func _activated(activation, value):
	match activation:
		"relu":
			return max(value, 0.0)
		"tanh":
			return tanh(value)
		"silu":
			return value * (1.0 + tanh(value / 2.0)) / 2.0
	return value


func _action(outputs, mask):
	var action = {}
	# Each part takes its own entries off the front.
	var allowed = [] if mask == null else _flatten(mask)
	for part in _policy["actions"]:
		var values
		match part["kind"]:
			"box":
				values = _box(part, outputs)
			"bits":
				values = _bits(part, outputs, allowed)
			_:
				values = _choices(part, outputs, allowed)
		var value = values[0] if part["single"] else values
		if part["path"].size() == 0:
			return value
		_put(action, part["path"], value)
	return action


func _put(action, path, value):
	for index in range(path.size() - 1):
		if not action.has(path[index]):
			action[path[index]] = {}
		action = action[path[index]]
	action[path[-1]] = value


func _box(part, outputs):
	var values = []
	for index in range(part["low"].size()):
		var unit = outputs[int(part["column"]) + index]
		var value = part["center"][index] + (tanh(unit) if part["tanh"] else unit) * part["half_range"][index]
		value = clamp(value, part["low"][index], part["high"][index])
		values.append(int(round(value)) if part["whole"] else value)
	return values


func _bits(part, outputs, allowed):
	var values = []
	for index in range(int(part["size"])):
		var may_be_off = _next_allowed(allowed)
		var may_be_on = _next_allowed(allowed)
		values.append(int(may_be_on and (outputs[int(part["column"]) + index] > 0 or not may_be_off)))
	return values


func _choices(part, outputs, allowed):
	var values = []
	var column = int(part["column"])
	for index in range(part["counts"].size()):
		var best = -1
		for choice in range(int(part["counts"][index])):
			if _next_allowed(allowed) and (best < 0 or outputs[column + choice] > outputs[column + best]):
				best = choice
		values.append(int(max(best, 0) + part["starts"][index]))
		column += int(part["counts"][index])
	return values


func _next_allowed(allowed):
	return allowed.size() == 0 or allowed.pop_front() != 0
