package upgrade

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"

	"golang.org/x/sys/unix"
)

// protocolVersion changes only when processes could misread each other. Unknown kinds of frame,
// and parts of an unknown name or version, are skipped, so adding those needs no new version.
const protocolVersion = 1

// The conversation, in order. Every frame is a header, a name and data.
const (
	kindHello    = 'H' // old: the protocol's version
	kindFile     = 'F' // old: one descriptor of a named group
	kindEnd      = 'E' // old: no more files, or no more parts
	kindShared   = 'S' // either: one shared value, with the files and whenever it has changed
	kindWant     = 'W' // new: send the parts now
	kindPart     = 'P' // old: one part, before the commit or after
	kindReady    = 'R' // new: about to accept
	kindFailed   = 'X' // new: why it gives up
	kindCommit   = 'C' // old: the service is yours
	kindInflight = 'I' // old: its open requests by URL, as JSON
	kindClaim    = 'L' // old: the places that it needs under each limit, before the commit and after
	kindGrant    = 'G' // new: those that it may use. An empty one, before kindReady, offers to answer.
	kindSync     = 'Y' // old: say when all before this has been applied; new: it has
)

// placesVersion is that of claims and grants, which are JSON objects from a limit's name to a number of places.
const placesVersion = 1

const (
	headerBytes  = 10 // kind (1), name length (1), version (4), data length (4), big-endian
	maxDataBytes = 1 << 30
)

type frame struct {
	kind    byte
	name    string
	version uint32
	data    []byte
	file    *os.File
}

func placesFrame(kind byte, places map[string]int) frame {
	data, _ := json.Marshal(places) // Strings and numbers always encode.
	return frame{kind: kind, version: placesVersion, data: data}
}

// places reads a claim or a grant. It is nil for one that this version can't read.
func (f frame) places() map[string]int {
	var places map[string]int
	if f.version != placesVersion || json.Unmarshal(f.data, &places) != nil {
		return nil
	}
	return places
}

func writeFrames(conn *net.UnixConn, frames []frame) error {
	for _, f := range frames {
		if err := writeFrame(conn, f); err != nil {
			return err
		}
	}
	return nil
}

func writeFrame(conn *net.UnixConn, f frame) error {
	if len(f.name) > 255 || len(f.data) > maxDataBytes {
		return fmt.Errorf("%q, of %d bytes, is too large to hand over", f.name, len(f.data))
	}
	head := []byte{f.kind, byte(len(f.name))}
	head = binary.BigEndian.AppendUint32(head, f.version)
	head = binary.BigEndian.AppendUint32(head, uint32(len(f.data)))
	head = append(head, f.name...)
	if f.file != nil {
		if err := writeWithFile(conn, head[:1], f.file); err != nil {
			return err
		}
		head = head[1:]
	}
	_, err := (&net.Buffers{head, f.data}).WriteTo(conn)
	return err
}

// writeWithFile avoids File.Fd, which would put a socket that is still being polled into blocking mode.
func writeWithFile(conn *net.UnixConn, data []byte, file *os.File) error {
	raw, err := file.SyscallConn()
	if err != nil {
		return err
	}
	var sendErr error
	err = raw.Control(func(fd uintptr) { _, _, sendErr = conn.WriteMsgUnix(data, unix.UnixRights(int(fd)), nil) })
	return errors.Join(err, sendErr)
}

func readFrame(conn *net.UnixConn) (frame, error) {
	kind, control := make([]byte, 1), make([]byte, unix.CmsgSpace(4))
	n, controlBytes, flags, _, err := conn.ReadMsgUnix(kind, control)
	switch {
	case err != nil:
		return frame{}, err
	case n == 0:
		return frame{}, io.EOF
	case flags&unix.MSG_CTRUNC != 0:
		return frame{}, errors.New("a descriptor was lost in transit; is the open file limit reached?")
	}
	var file *os.File
	if messages, _ := unix.ParseSocketControlMessage(control[:controlBytes]); len(messages) == 1 {
		if fds, _ := unix.ParseUnixRights(&messages[0]); len(fds) > 0 {
			file = os.NewFile(uintptr(fds[0]), "inherited")
		}
	}
	f, err := decodeFrame(io.MultiReader(bytes.NewReader(kind), conn))
	if err != nil || f.kind != kindFile {
		file.Close()
		return f, err
	}
	if f.file = file; file == nil {
		return frame{}, errors.New("a file came without its descriptor")
	}
	return f, nil
}

func decodeFrame(r io.Reader) (frame, error) {
	var head [headerBytes]byte
	if _, err := io.ReadFull(r, head[:]); err != nil {
		return frame{}, err
	}
	nameBytes, dataBytes := int64(head[1]), int64(binary.BigEndian.Uint32(head[6:]))
	if dataBytes > maxDataBytes {
		return frame{}, fmt.Errorf("a frame of %d bytes is over the limit", dataBytes)
	}
	var body bytes.Buffer // grows with what arrives, not with what is claimed
	if _, err := io.CopyN(&body, r, nameBytes+dataBytes); err != nil {
		return frame{}, err
	}
	return frame{kind: head[0], name: string(body.Next(int(nameBytes))), version: binary.BigEndian.Uint32(head[2:]), data: body.Bytes()}, nil
}
