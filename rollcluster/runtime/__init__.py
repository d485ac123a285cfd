"""What any process that runs the app needs, whatever its engine or role."""
