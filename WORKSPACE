workspace(name = "kerasx")
