# Keys and TLS on every side. Relative paths start from this file's folder.

listen: 0.0.0.0:8443
tls: {cert_file: tls/server.crt, key_file: tls/server.key}

admin:
  listen: 0.0.0.0:9190
  # In the unit: LoadCredential=admin-token:/etc/warmpath/admin-token
  token: {credential: admin-token}
  tls: {cert_file: tls/server.crt, key_file: tls/server.key}

clients:
  api_keys:
    - {file: keys/product, tenant: product, priority: high}
    - {file: keys/research, tenant: research, priority: low}
  cors_origins: [https://chat.example.com]
  hide_routing: true

endpoint_defaults:
  api_key: {file: keys/engines}
  tls: {ca_file: tls/engines-ca.crt}

endpoints:
  - https://gpu1.example.internal:8000
  - https://gpu2.example.internal:8000
