"""Whether drift is found when it is there, and only then, and how long that takes."""
