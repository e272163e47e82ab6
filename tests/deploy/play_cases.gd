extends SceneTree


func _init():
	for each in _read("res://cases.json"):
		var policy = load("res://reverie_policy.gd").new()
		policy.setup(_read("res://%d.json" % each["policy"]))
		print("action ", to_json(policy.act(each["obs"], each["mask"])))
	quit()


func _read(path):
	var file = File.new()
	file.open(path, File.READ)
	return parse_json(file.get_as_text())
