package discovery

import (
	"log/slog"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// ClientConfig reads the credentials, for another part of the daemon that uses the same cluster.
func (e Etcd) ClientConfig(logger *slog.Logger) (clientv3.Config, error) {
	return (&etcdSource{config: e, opts: Options{Logger: logger}}).clientConfig()
}
