package extproc

import (
	"bytes"
	"slices"

	"google.golang.org/protobuf/encoding/protowire"
)

// MaxPieceBytes is the most of a body that one message should carry.
const MaxPieceBytes = 62_000

// A Mutation is a HeaderMutation. Envoy applies its removals first. The zero value changes nothing.
type Mutation []byte

// Set replaces every field of that name.
func Set[N, V string | []byte](m Mutation, name N, value V) Mutation {
	const overwrite = 2
	header := textSize(len(name)) + textSize(len(value))
	m = appendOpening(m, 1, textSize(header)+2)
	m = appendText(appendText(appendOpening(m, 1, header), 1, name), 3, value)
	return appendVarint(m, 3, overwrite)
}

// SetLines is Set for each of HTTP/1's header lines.
func SetLines(m Mutation, lines []byte) Mutation {
	for line := range bytes.Lines(lines) {
		name, value, _ := bytes.Cut(bytes.TrimRight(line, "\r\n"), []byte(": "))
		m = Set(m, name, value)
		// The name was copied just before the value's tag and length, the value and the action.
		copied := m[len(m)-2-textSize(len(value))-len(name):][:len(name)]
		for i, c := range copied {
			if 'A' <= c && c <= 'Z' {
				copied[i] += 'a' - 'A'
			}
		}
	}
	return m
}

// Remove drops every field of that name.
func Remove[N string | []byte](m Mutation, name N) Mutation { return appendText(m, 2, name) }

// answer is the number of the ProcessingResponse's field that answers the part.
func (p Part) answer() protowire.Number { return protowire.Number(p - 1) }

// AppendHeaders appends the ProcessingResponse that lets headers pass, with changes.
func AppendHeaders(dst []byte, part Part, m Mutation) []byte {
	common := textSize(len(m))
	dst = appendOpening(appendOpening(dst, part.answer(), textSize(common)), 1, common)
	return appendText(dst, 2, []byte(m))
}

// AppendUnchanged appends the ProcessingResponse that lets trailers pass, or a piece of a Streamed body.
func AppendUnchanged(dst []byte, part Part) []byte { return appendOpening(dst, part.answer(), 0) }

// AppendBody appends the ProcessingResponse that carries a piece of a FullDuplex body.
func AppendBody(dst []byte, part Part, piece []byte, end bool) []byte {
	streamed := textSize(len(piece))
	if end {
		streamed += 2
	}
	mutation := textSize(streamed)
	common := textSize(mutation)
	dst = slices.Grow(dst, textSize(textSize(common)))
	dst = appendOpening(appendOpening(dst, part.answer(), textSize(common)), 1, common)
	dst = appendText(appendOpening(appendOpening(dst, 3, mutation), 3, streamed), 1, piece)
	if end {
		dst = appendVarint(dst, 2, 1)
	}
	return dst
}

// AppendImmediate appends the ProcessingResponse with which Envoy answers the client itself, or cuts
// a response that has begun. details goes to Envoy's access log, and has no spaces.
func AppendImmediate(dst []byte, status int, m Mutation, body []byte, details string) []byte {
	response := appendText(nil, 1, appendVarint(nil, 1, uint64(status)))
	response = appendText(appendText(appendText(response, 2, []byte(m)), 3, body), 5, details)
	return appendText(dst, 7, response)
}

// AppendMetadata adds dynamic metadata of one string to the ProcessingResponse in dst.
func AppendMetadata(dst []byte, namespace, key string, value []byte) []byte {
	// Each level is a Struct whose one entry is a key and a Value.
	inner := textSize(len(key)) + textSize(textSize(len(value)))
	outer := textSize(len(namespace)) + textSize(textSize(textSize(inner)))
	dst = appendText(appendOpening(appendOpening(dst, 8, textSize(outer)), 1, outer), 1, namespace)
	dst = appendOpening(appendOpening(dst, 2, textSize(textSize(inner))), 5, textSize(inner))
	dst = appendText(appendOpening(dst, 1, inner), 1, key)
	return appendText(appendOpening(dst, 2, textSize(len(value))), 3, value)
}

// textSize is the size of a field that holds n bytes. Every number written here takes a tag of one byte.
func textSize(n int) int { return 1 + protowire.SizeBytes(n) }

// appendOpening begins a field whose size bytes follow.
func appendOpening(dst []byte, number protowire.Number, size int) []byte {
	return protowire.AppendVarint(protowire.AppendTag(dst, number, protowire.BytesType), uint64(size))
}

func appendText[T string | []byte](dst []byte, number protowire.Number, text T) []byte {
	return append(appendOpening(dst, number, len(text)), text...)
}

func appendVarint(dst []byte, number protowire.Number, value uint64) []byte {
	return protowire.AppendVarint(protowire.AppendTag(dst, number, protowire.VarintType), value)
}
