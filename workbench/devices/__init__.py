"""One back end a framework. Each is imported only when a session asks for it."""
