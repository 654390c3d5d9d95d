"""libSQL's protocol, Hrana, over HTTP: a translation onto the client's loop, for clients in other languages."""
