package picker

import (
	"github.com/bytedance/gopkg/lang/mcache"
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/encoding/proto"
	"google.golang.org/grpc/mem"

	"warmpath/l7/picker/extproc"
)

// codec reads and writes ext_proc's messages in pooled memory, and leaves those of health checks to protobuf.
type codec struct{ encoding.CodecV2 }

func newCodec() codec { return codec{encoding.GetCodecV2(proto.Name)} }

// incoming is the last message from Envoy. What it points to is valid until the next, or until free.
type incoming struct {
	extproc.Request
	buffer mem.Buffer
}

func (in *incoming) free() {
	if in.buffer != nil {
		in.buffer.Free()
		in.buffer = nil
	}
}

func (c codec) Unmarshal(data mem.BufferSlice, v any) error {
	in, ok := v.(*incoming)
	if !ok {
		return c.CodecV2.Unmarshal(data, v)
	}
	in.buffer = data.MaterializeToBuffer(bufferPool{})
	return in.Parse(in.buffer.ReadOnlyData())
}

// Marshal takes over a mem.Buffer, which holds a whole message.
func (c codec) Marshal(v any) (mem.BufferSlice, error) {
	if buffer, ok := v.(mem.Buffer); ok {
		return mem.BufferSlice{buffer}, nil
	}
	return c.CodecV2.Marshal(v)
}

// bodyMessage copies a piece of a body, because gRPC writes a message some time after it was sent.
func bodyMessage(part extproc.Part, piece []byte, end bool) mem.Buffer {
	const framingBytes = 32
	size := len(piece) + framingBytes
	if mem.IsBelowBufferPoolingThreshold(size) {
		return mem.SliceBuffer(extproc.AppendBody(nil, part, piece, end))
	}
	message := extproc.AppendBody(mcache.Malloc(0, size), part, piece, end)
	return mem.NewBuffer(&message, bufferPool{})
}

// bufferPool has a size for each power of two, and clears nothing. gRPC's own takes and clears a
// megabyte for anything over 32 KiB.
type bufferPool struct{}

func (bufferPool) Get(length int) *[]byte { return new(mcache.Malloc(length)) }

func (bufferPool) Put(buffer *[]byte) { mcache.Free(*buffer) }
