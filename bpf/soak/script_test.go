//go:build soak

package soak

import (
	"bufio"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"time"
)

type kind int

const (
	plain   kind = iota // one write for each event
	batched             // several events in a write
	split               // writes end anywhere
	odd                 // chunk extensions, events over several chunks, trailers
	stalled             // more than a loan's worth, to a client that stops reading
	departs             // the client leaves part way
	cut                 // the engine closes part way
	kinds
)

func (k kind) String() string {
	return [...]string{"plain", "batched", "split", "odd", "stalled", "departs", "cut"}[k]
}

// mix gives the kinds of a hundred responses in a row.
var mix = func() (mix []kind) {
	for k, share := range [kinds]int{plain: 50, batched: 10, split: 25, odd: 8, stalled: 1, departs: 4, cut: 2} {
		for range share {
			mix = append(mix, kind(k))
		}
	}
	rand.New(rand.NewPCG(1, 1)).Shuffle(len(mix), func(i, j int) { mix[i], mix[j] = mix[j], mix[i] })
	return mix
}()

// A script is one response. The engine and the client each derive it from the request's seed, and
// no two events of a run are alike.
type script struct {
	kind   kind
	body   []byte   // what the client should get
	writes [][]byte // what the engine sends after its head
}

func newScript(seed uint64) script {
	random := rand.New(rand.NewPCG(seed, 0))
	s := script{kind: mix[seed%uint64(len(mix))]}
	count, size := 4+random.IntN(12), 150
	if s.kind == stalled {
		count, size = 150, 8000
	}
	for i := range count {
		noise := make([]byte, 1+random.IntN(size))
		if random.IntN(50) == 0 {
			noise = make([]byte, random.IntN(12000))
		}
		for j := range noise {
			noise[j] = byte(random.Uint32())
		}
		s.add(random, fmt.Sprintf(`{"id":"%d-%d","choices":[{"text":"%s"}]}`, seed, i, hex.EncodeToString(noise)))
	}
	if s.kind == cut {
		last := &s.writes[len(s.writes)-1]
		*last = (*last)[:1+random.IntN(len(*last))]
		return s
	}
	if random.IntN(2) == 0 {
		s.add(random, `{"choices":[],"usage":{"prompt_tokens":9,"completion_tokens":9}}`)
	}
	s.add(random, "[DONE]")
	if s.kind == odd {
		s.send(random, []byte("0\r\nX-Trailer: yes\r\n\r\n"))
	} else {
		s.send(random, []byte("0\r\n\r\n"))
	}
	return s
}

func (s *script) add(random *rand.Rand, data string) {
	event := "data: " + data + "\n\n"
	s.body = append(s.body, event...)
	extension := ""
	if s.kind == odd {
		switch random.IntN(4) {
		case 0:
			extension = ";name=value"
		case 1:
			at := 1 + random.IntN(len(event)-1)
			s.send(random, fmt.Appendf(nil, "%X\r\n%s\r\n", at, event[:at]))
			event = event[at:]
		}
	}
	s.send(random, fmt.Appendf(nil, "%x%s\r\n%s\r\n", len(event), extension, event))
}

func (s *script) send(random *rand.Rand, wire []byte) {
	if (s.kind == batched || s.kind == split) && len(s.writes) > 0 && random.IntN(3) == 0 {
		last := len(s.writes) - 1
		wire, s.writes = append(s.writes[last], wire...), s.writes[:last]
	}
	if s.kind == split && random.IntN(2) == 0 {
		at := 1 + random.IntN(len(wire)-1)
		s.writes, wire = append(s.writes, wire[:at:at]), wire[at:]
	}
	s.writes = append(s.writes, wire)
}

// serveScripts is the engine. It frames its responses itself, to decide where each write ends.
func serveScripts(conn net.Conn) {
	defer conn.Close()
	input := bufio.NewReader(conn)
	for {
		request, err := http.ReadRequest(input)
		if err != nil {
			return
		}
		body, err := io.ReadAll(request.Body)
		if err != nil {
			return
		}
		var asked struct{ Seed uint64 }
		if request.URL.Path == "/v1/completions" && json.Unmarshal(body, &asked) == nil {
			if !play(conn, newScript(asked.Seed)) {
				return
			}
			continue
		}
		status, reply := "404 Not Found", "{}"
		if request.URL.Path == "/health" || request.URL.Path == "/v1/models" {
			status, reply = "200 OK", `{"data":[{"id":"soak"}]}`
		}
		if _, err := fmt.Fprintf(conn, "HTTP/1.1 %s\r\nContent-Length: %d\r\n\r\n%s", status, len(reply), reply); err != nil {
			return
		}
	}
}

func play(conn net.Conn, s script) (keepAlive bool) {
	_, err := io.WriteString(conn, "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n")
	for _, write := range s.writes {
		if err != nil {
			break
		}
		// Some writes follow at once, to race with the daemon's handing back and forth.
		time.Sleep(time.Duration(rand.IntN(4)) * 3 * time.Millisecond)
		_, err = conn.Write(write)
	}
	return err == nil && s.kind != cut
}
