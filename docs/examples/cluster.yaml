# The file of one node among many. Each registers its own engines and routes to everyone's. One of
# them schedules for all, and "warmpath drain" on any of them drains on all.

listen: 0.0.0.0:8080

# The other balancers reach this one by its host name, unless "advertise" gives another address.
# Make the token once, with "openssl rand -hex 32", and copy it to every node.
peers:
  listen: 0.0.0.0:9191
  token: {file: peers-token}

discovery:
  etcd:
    endpoints:
      - http://etcd1.example.internal:2379
      - http://etcd2.example.internal:2379
      - http://etcd3.example.internal:2379
    register:
      - url: http://gpu1.example.internal:8000

# The star stands for each engine's own host, so this suits one engine on each. Engines that
# share a host need ports of their own, under endpoints.
endpoint_defaults:
  kv_events: tcp://*:5557
  max_requests: 256 # from all the balancers together

# The leader's queue is the whole fleet's.
queue:
  size: 8192

tokenizer:
  asset_roots: [/srv/warmpath/assets]

log:
  format: json
  access_file: /var/log/warmpath/access.log
