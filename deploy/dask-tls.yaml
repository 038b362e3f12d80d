# Dask's settings for every container: no connection without a certificate from our authority.
distributed:
  comm:
    require-encryption: true
    default-scheme: tls
    tls:
      ca-file: /tls/ca.pem
      scheduler: { cert: /tls/cert.pem, key: /tls/key.pem }
      worker: { cert: /tls/cert.pem, key: /tls/key.pem }
      client: { cert: /tls/cert.pem, key: /tls/key.pem }
