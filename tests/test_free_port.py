import socket

from harness.waiting import free_port


def test_no_port_is_given_twice_and_a_server_can_listen_on_each():
    ports = [free_port() for _ in range(500)]
    assert len(set(ports)) == len(ports)
    for port in ports:
        socket.create_server(("127.0.0.1", port)).close()
