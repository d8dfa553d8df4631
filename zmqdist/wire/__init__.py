"""ZeroMQ sockets with their traps disarmed. Nothing else imports zmq."""
