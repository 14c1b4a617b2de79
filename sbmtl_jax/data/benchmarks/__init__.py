"""The benchmark's five sets, as they are downloaded."""
