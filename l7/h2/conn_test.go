package h2

import (
	"bytes"
	"errors"
	"io"
	"slices"
	"strings"
	"testing"

	"golang.org/x/net/http2"
)

type recording struct{ bytes.Buffer }

func (*recording) Close() error { return nil }

func TestNoticeGoesOnlyWhereAFrameMay(t *testing.T) {
	var output bytes.Buffer
	server := http2.NewFramer(&output, nil)
	var ends []int
	for _, write := range []func() error{
		func() error { return server.WriteSettings() },
		func() error {
			return server.WriteHeaders(http2.HeadersFrameParam{StreamID: 1, BlockFragment: []byte("a")})
		},
		func() error { return server.WriteContinuation(1, false, []byte("b")) },
		func() error { return server.WriteContinuation(1, true, []byte("c")) },
		func() error { return server.WriteData(1, false, bytes.Repeat(notice, 20)) },
		func() error { return server.WriteGoAway(1, http2.ErrCodeNo, nil) },
		func() error { return server.WriteData(1, true, nil) },
	} {
		if err := write(); err != nil {
			t.Fatal(err)
		}
		ends = append(ends, output.Len())
	}
	for due := range output.Len() + 1 {
		var sent recording
		c := &conn{socket: &sent}
		_, _ = c.Write(output.Bytes()[:due])
		c.giveNotice()
		for piece := range slices.Chunk(output.Bytes()[due:], 1) {
			_, _ = c.Write(piece)
		}

		var got []string
		for client := http2.NewFramer(nil, &sent); ; {
			frame, err := client.ReadFrame()
			if errors.Is(err, io.EOF) {
				break
			} else if err != nil {
				t.Fatalf("due at byte %d: %v after %v", due, err, got)
			}
			name := frame.Header().Type.String()[:1]
			if away, ok := frame.(*http2.GoAwayFrame); ok && away.LastStreamID == 1<<31-1 && away.ErrCode == http2.ErrCodeNo {
				name = "!"
			}
			got = append(got, name)
		}
		want := "SHCCDGD"
		switch {
		case due <= ends[0]:
			want = "S!HCCDGD"
		case due <= ends[3]:
			want = "SHCC!DGD"
		case due <= ends[4]:
			want = "SHCCD!GD"
		}
		if strings.Join(got, "") != want {
			t.Errorf("due at byte %d: got %v, want %s", due, got, want)
		}
	}
}
