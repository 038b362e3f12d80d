"""Statistical building blocks that all method families share. They know no method."""
