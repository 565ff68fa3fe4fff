package extproc

import (
	"bytes"
	"slices"
	"strings"
	"testing"

	core "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	pb "github.com/envoyproxy/go-control-plane/envoy/service/ext_proc/v3"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	"warmpath/l7/http1"
)

// encode has Envoy's own types encode a ProcessingRequest that is written in JSON, where bytes are base64.
func encode(t testing.TB, text string) []byte {
	t.Helper()
	var message pb.ProcessingRequest
	if err := protojson.Unmarshal([]byte(text), &message); err != nil {
		t.Fatal(err)
	}
	encoded, err := proto.Marshal(&message)
	if err != nil {
		t.Fatal(err)
	}
	return encoded
}

const firstMessage = `{
	"request_headers": {"end_of_stream": true, "headers": {"headers": [
		{"key": ":path", "raw_value": "L3Yx"}, {"key": "old", "value": "style"}, {"key": "empty"}]}},
	"metadata_context": {"filter_metadata": {"other": {"one": "no"}, "ours": {"one": "a,b", "list": ["a", 7, "b"], "none": [], "blank": "", "number": 7}}},
	"attributes": {"envoy.filters.http.ext_proc": {"source.address": "10.0.0.1:5"}},
	"protocol_config": {"request_body_mode": "FULL_DUPLEX_STREAMED", "response_body_mode": "STREAMED"},
	"observability_mode": true}`

func TestParseReadsWhatEnvoysTypesWrite(t *testing.T) {
	var r Request
	if err := r.Parse(encode(t, firstMessage)); err != nil {
		t.Fatal(err)
	}
	if r.Part != RequestHeaders || !r.End || !r.Observes || !r.HasModes || r.RequestMode != FullDuplex || r.ResponseMode != Streamed {
		t.Errorf("got %+v", r)
	}
	if h := r.Header; len(h) != 3 || string(h.Get(":path")) != "/v1" || string(h.Get("old")) != "style" || h.Get("empty") == nil {
		t.Errorf("got the header %q", h)
	}
	for key, want := range map[string][]string{"one": {"a,b"}, "list": {"a", "", "b"}, "none": {}, "blank": {""}, "number": {}, "absent": nil} {
		if got, found := r.Metadata("ours", key); !slices.Equal(got, want) || found != (want != nil) {
			t.Errorf("%s is %q (%v), want %q", key, got, found, want)
		}
	}
	if got := r.Attribute("source.address"); got != "10.0.0.1:5" || r.Attribute("absent") != "" {
		t.Errorf("the source is %q", got)
	}

	for text, want := range map[string]Request{
		`{"response_headers": {}}`:                                   {Part: ResponseHeaders},
		`{"request_body": {"body": "aGk="}}`:                         {Part: RequestBody, Body: []byte("hi")},
		`{"response_body": {"end_of_stream": true}}`:                 {Part: ResponseBody, End: true},
		`{"request_trailers": {"trailers": {"headers": [{}]}}}`:      {Part: RequestTrailers},
		`{"response_trailers": {}}`:                                  {Part: ResponseTrailers},
		`{"protocol_config": {"response_body_mode": "NONE"}}`:        {HasModes: true},
		`{"metadata_context": {"filter_metadata": {"nothing": {}}}}`: {},
	} {
		if err := r.Parse(encode(t, text)); err != nil || r.Part != want.Part || r.End != want.End || r.HasModes != want.HasModes ||
			!bytes.Equal(r.Body, want.Body) || len(r.Header) != 0 || r.ResponseMode != None {
			t.Errorf("%s gave %+v, %v", text, r, err)
		}
	}
}

func TestParseKeepsABoundedNumberOfHeaders(t *testing.T) {
	var r Request
	if err := r.Parse(encode(t, `{"request_headers": {"headers": {"headers": [`+strings.Repeat(`{"key": "a"},`, 5000)+`{}]}}}`)); err != nil || len(r.Header) != http1.MaxFields+1 {
		t.Errorf("kept %d headers, with %v", len(r.Header), err)
	}
}

func TestParseRefusesAMessageThatIsCut(t *testing.T) {
	message := encode(t, `{"request_body": {"body": "aGVsbG8=", "end_of_stream": true}}`)
	for n := 1; n < len(message); n++ {
		if err := new(Request).Parse(message[:n]); err == nil {
			t.Errorf("the first %d bytes passed", n)
		}
	}
}

func TestEnvoysTypesReadWhatIsAppended(t *testing.T) {
	// The sizes lie on both sides of each step in the size of a length.
	for _, size := range []int{0, 1, 100, 110, 120, 127, 128, 16370, 16383, 16384, MaxPieceBytes} {
		text := bytes.Repeat([]byte("Ab"), size)[:size]
		check := func(got []byte, want *pb.ProcessingResponse) {
			t.Helper()
			var read pb.ProcessingResponse
			if err := proto.Unmarshal(got, &read); err != nil || !proto.Equal(&read, want) {
				t.Errorf("size %d: read %.300v (%v), want %.300v", size, &read, err, want)
			}
		}
		changes := Remove(SetLines(Set(nil, "one", text), []byte("X-Two: "+string(text)+"\r\nThree: A: b\r\n")), "gone")
		mutation := &pb.HeaderMutation{RemoveHeaders: []string{"gone"}}
		for _, header := range []*core.HeaderValue{{Key: "one", RawValue: text}, {Key: "x-two", RawValue: text}, {Key: "three", RawValue: []byte("A: b")}} {
			mutation.SetHeaders = append(mutation.SetHeaders, &core.HeaderValueOption{Header: header, AppendAction: core.HeaderValueOption_OVERWRITE_IF_EXISTS_OR_ADD})
		}
		headers := &pb.HeadersResponse{Response: &pb.CommonResponse{HeaderMutation: mutation}}
		check(AppendHeaders(nil, ResponseHeaders, changes), &pb.ProcessingResponse{Response: &pb.ProcessingResponse_ResponseHeaders{ResponseHeaders: headers}})

		picked := fromJSON(t, `{"dynamic_metadata": {"envoy.lb": {"key": "`+string(text)+`"}}}`)
		picked.Response = &pb.ProcessingResponse_RequestHeaders{RequestHeaders: headers}
		check(AppendMetadata(AppendHeaders(nil, RequestHeaders, changes), "envoy.lb", "key", text), picked)

		refusal := fromJSON(t, `{"immediate_response": {"status": {"code": 429}, "details": "why"}}`)
		refusal.GetImmediateResponse().Headers, refusal.GetImmediateResponse().Body = mutation, text
		check(AppendImmediate(nil, 429, changes, text, "why"), refusal)

		piece := func(end bool) *pb.BodyResponse {
			streamed := &pb.BodyMutation_StreamedResponse{StreamedResponse: &pb.StreamedBodyResponse{Body: text, EndOfStream: end}}
			return &pb.BodyResponse{Response: &pb.CommonResponse{BodyMutation: &pb.BodyMutation{Mutation: streamed}}}
		}
		check(AppendBody(nil, RequestBody, text, true), &pb.ProcessingResponse{Response: &pb.ProcessingResponse_RequestBody{RequestBody: piece(true)}})
		check(AppendBody(nil, ResponseBody, text, false), &pb.ProcessingResponse{Response: &pb.ProcessingResponse_ResponseBody{ResponseBody: piece(false)}})
		for part, name := range map[Part]string{RequestTrailers: "request_trailers", ResponseTrailers: "response_trailers", ResponseBody: "response_body"} {
			check(AppendUnchanged(nil, part), fromJSON(t, `{"`+name+`": {}}`))
		}
	}
}

func fromJSON(t *testing.T, text string) *pb.ProcessingResponse {
	t.Helper()
	message := new(pb.ProcessingResponse)
	if err := protojson.Unmarshal([]byte(text), message); err != nil {
		t.Fatal(err)
	}
	return message
}

// FuzzParse holds Parse to Envoy's types on whatever they accept, as they would write it, and to not panicking on the rest.
func FuzzParse(f *testing.F) {
	f.Add(encode(f, firstMessage))
	f.Add(encode(f, `{"response_body": {"body": "aGk=", "end_of_stream": true}}`))
	f.Fuzz(func(t *testing.T, data []byte) {
		var got Request
		if got.Parse(data) == nil {
			got.Metadata("ours", "list")
			got.Attribute("source.address")
		}
		var want pb.ProcessingRequest
		if (proto.UnmarshalOptions{DiscardUnknown: true}).Unmarshal(data, &want) != nil {
			return
		}
		data, _ = proto.Marshal(&want)
		if err := got.Parse(data); err != nil {
			t.Fatal(err)
		}
		headers := slices.Concat(want.GetRequestHeaders().GetHeaders().GetHeaders(), want.GetResponseHeaders().GetHeaders().GetHeaders())
		end := want.GetRequestHeaders().GetEndOfStream() || want.GetResponseHeaders().GetEndOfStream() ||
			want.GetRequestBody().GetEndOfStream() || want.GetResponseBody().GetEndOfStream()
		if len(got.Header) != min(len(headers), http1.MaxFields+1) || got.End != end || (got.Part == 0) != (want.Request == nil) ||
			!bytes.Equal(got.Body, slices.Concat(want.GetRequestBody().GetBody(), want.GetResponseBody().GetBody())) {
			t.Fatalf("got %+v, want %v", got, &want)
		}
		for i, f := range got.Header {
			if string(f.Name) != headers[i].Key || len(headers[i].RawValue) > 0 && !bytes.Equal(f.Value, headers[i].RawValue) {
				t.Fatalf("header %d is %q, want %v", i, f, headers[i])
			}
		}
	})
}
