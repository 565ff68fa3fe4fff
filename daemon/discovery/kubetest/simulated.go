package kubetest

import (
	"crypto/tls"
	"encoding/json"
	"fmt"
	"io"
	"log"
	"maps"
	"net"
	"net/http"
	"path"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
)

// simulatedPage is small, so that a few pods already take several pages.
const simulatedPage = 2

// Simulate serves pods and InferencePools from inside the test: paged lists, watches, selectors and graceful deletion.
// The discovery package runs the same tests against it and against Start, which keeps the two alike.
func Simulate(t *testing.T) *Cluster {
	t.Helper()
	c, key := newCluster(t)
	pair, err := tls.X509KeyPair(c.CA, key)
	if err != nil {
		t.Fatal(err)
	}
	c.server = &simulator{cluster: c, pair: pair, versions: []store{{}}, changed: make(chan struct{})}
	t.Cleanup(c.Kill)
	c.Restart()
	return c
}

type stored struct {
	Metadata struct {
		Name              string            `json:"name"`
		Labels            Labels            `json:"labels,omitempty"`
		Annotations       map[string]string `json:"annotations,omitempty"`
		DeletionTimestamp string            `json:"deletionTimestamp,omitempty"`
	} `json:"metadata"`
	Spec   json.RawMessage `json:"spec,omitempty"`
	Status json.RawMessage `json:"status,omitempty"`
}

// store holds every object by its path. Neither it nor they change once it is a version.
type store map[string]*stored

type simulator struct {
	cluster *Cluster
	pair    tls.Certificate
	stop    func()

	mu sync.Mutex
	// versions is indexed by resource version.
	versions []store
	// changed is closed and replaced with each version.
	changed chan struct{}
}

func (s *simulator) start(t *testing.T) {
	listener, err := net.Listen("tcp", strings.TrimPrefix(s.cluster.URL, "https://"))
	if err != nil {
		t.Fatal(err)
	}
	server := &http.Server{Handler: s, TLSConfig: &tls.Config{Certificates: []tls.Certificate{s.pair}}, ErrorLog: log.New(io.Discard, "", 0)}
	served := make(chan struct{})
	go func() {
		defer close(served)
		defer listener.Close()
		_ = server.ServeTLS(listener, "", "") // it ends with kill
	}()
	s.stop = func() { server.Close(); <-served }
}

func (s *simulator) kill() { s.stop() }

func (s *simulator) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	switch {
	case r.Header.Get("Authorization") != "Bearer "+s.cluster.token:
		refuse(w, http.StatusUnauthorized, "Unauthorized")
	case r.Method != http.MethodGet:
		s.change(w, r)
	case r.URL.Query().Has("watch"):
		s.watch(w, r)
	default:
		s.list(w, r)
	}
}

func refuse(w http.ResponseWriter, code int, message string) {
	w.WriteHeader(code)
	send(w, object{"kind": "Status", "code": code, "message": message})
}

func send(w io.Writer, o object) {
	_ = json.NewEncoder(w).Encode(o) // a client may leave whenever it likes
}

func (s *simulator) change(w http.ResponseWriter, r *http.Request) {
	s.mu.Lock()
	defer s.mu.Unlock()
	key, ofStatus := strings.CutSuffix(r.URL.Path, "/status")
	next := maps.Clone(s.versions[len(s.versions)-1])
	var o, given stored
	if next[key] != nil {
		o = *next[key]
	} else if ofStatus || r.Method == http.MethodDelete {
		refuse(w, http.StatusNotFound, key+" not found")
		return
	}
	next[key] = &o
	switch grace := r.URL.Query().Get("gracePeriodSeconds"); {
	case r.Method == http.MethodDelete && (grace == "" || grace == "0"):
		delete(next, key)
	case r.Method == http.MethodDelete:
		o.Metadata.DeletionTimestamp = time.Now().UTC().Format(time.RFC3339)
	case json.NewDecoder(r.Body).Decode(&given) != nil:
		refuse(w, http.StatusBadRequest, "malformed object")
		return
	case ofStatus:
		o.Status = given.Status
	default:
		given.Metadata.DeletionTimestamp = o.Metadata.DeletionTimestamp
		o.Metadata, o.Spec = given.Metadata, given.Spec
	}
	s.versions = append(s.versions, next)
	close(s.changed)
	s.changed = make(chan struct{})
}

func (s *simulator) history() ([]store, <-chan struct{}) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.versions, s.changed
}

// selected returns the objects that a request asks for. A malformed selector matches none.
func (all store) selected(r *http.Request) store {
	byLabel, labelErr := labels.Parse(r.URL.Query().Get("labelSelector"))
	byField, fieldErr := fields.ParseSelector(r.URL.Query().Get("fieldSelector"))
	some := maps.Clone(all)
	maps.DeleteFunc(some, func(key string, o *stored) bool {
		return labelErr != nil || fieldErr != nil || path.Dir(key) != r.URL.Path ||
			!byLabel.Matches(labels.Set(o.Metadata.Labels)) || !byField.Matches(fields.Set{"metadata.name": o.Metadata.Name})
	})
	return some
}

// list continues a list at VERSION/OFFSET.
func (s *simulator) list(w http.ResponseWriter, r *http.Request) {
	versions, _ := s.history()
	version, offset := len(versions)-1, 0
	_, _ = fmt.Sscanf(r.URL.Query().Get("continue"), "%d/%d", &version, &offset) // the first page has none
	objects := versions[version].selected(r)
	keys := slices.Sorted(maps.Keys(objects))[offset:]
	metadata := object{"resourceVersion": strconv.Itoa(version)}
	if len(keys) > simulatedPage {
		keys, metadata["continue"] = keys[:simulatedPage], fmt.Sprint(version, "/", offset+simulatedPage)
	}
	items := []*stored{}
	for _, key := range keys {
		items = append(items, objects[key])
	}
	send(w, object{"metadata": metadata, "items": items})
}

// watch tells of an object that starts or ceases to match as added or deleted.
func (s *simulator) watch(w http.ResponseWriter, r *http.Request) {
	version, _ := strconv.Atoi(r.URL.Query().Get("resourceVersion"))
	for {
		versions, changed := s.history()
		for ; version+1 < len(versions); version++ {
			before, after := versions[version].selected(r), versions[version+1].selected(r)
			for key, o := range after {
				if before[key] == nil {
					send(w, object{"type": "ADDED", "object": o})
				} else if before[key] != o {
					send(w, object{"type": "MODIFIED", "object": o})
				}
			}
			for key, o := range before {
				if after[key] == nil {
					send(w, object{"type": "DELETED", "object": o})
				}
			}
		}
		w.(http.Flusher).Flush()
		select {
		case <-changed:
		case <-r.Context().Done():
			return
		}
	}
}
