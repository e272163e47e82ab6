extends SceneTree


func _init():
	for each in _read("res://cases.json"):
		var policy = load("res://reverie_policy.gd").new()
		policy.setup(_read("res://%d.json" % each["policy"]))
		print("action ", JSON.stringify(policy.act(each["obs"], each["mask"])))
	quit()


func _read(path):
	return JSON.parse_string(FileAccess.get_file_as_string(path))
