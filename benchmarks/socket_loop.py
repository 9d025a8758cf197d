"""Run the simplest possible client: `socket_loop.py PORT STREAMS REQUESTS TOKENS`.

It parses nothing, and prints the median time to the bytes that hold the first token.
"""

import json
import selectors
import socket
import statistics
import sys
import time

# This is the first word that the reference server sends.
FIRST_TOKEN = b" and"


def main(port: int, streams: int, requests: int, tokens: int) -> None:
    message = {"role": "user", "content": "word " * 256}
    body = json.dumps({"model": "m", "messages": [message], "max_tokens": tokens, "stream": True})
    head = f"Host: here\r\nConnection: close\r\nContent-Length: {len(body)}"
    request = f"POST /v1/chat/completions HTTP/1.1\r\n{head}\r\n\r\n{body}".encode()
    selector = selectors.DefaultSelector()
    waits = []
    sent: dict[socket.socket, float] = {}
    while requests or selector.get_map():
        while requests and len(selector.get_map()) < streams:
            connection = socket.create_connection(("127.0.0.1", port))
            sent[connection], requests = time.monotonic(), requests - 1
            connection.sendall(request)
            selector.register(connection, selectors.EVENT_READ, connection)
        for key, _ in selector.select():
            if not (data := key.data.recv(1 << 16)):
                selector.unregister(key.data)
                key.data.close()
            elif key.data in sent and FIRST_TOKEN in data:
                waits.append(time.monotonic() - sent.pop(key.data))
    print(1000 * statistics.median(waits))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
