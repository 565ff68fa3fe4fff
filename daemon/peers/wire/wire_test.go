package wire

import (
	"encoding/hex"
	"fmt"
	"reflect"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/encoding/protowire"

	"warmpath/scheduler/prefix"
)

func decode(frame []byte) (messages []Message, err error) {
	err = Decode(frame, func(m Message) error {
		messages = append(messages, m)
		return nil
	})
	return messages, err
}

// filled gives one message of each kind, in which each field has a value of its own.
func filled() (messages []Message) {
	for kind := protowire.Number(1); newMessage(kind) != nil; kind++ {
		m := newMessage(kind)
		value := reflect.ValueOf(m).Elem()
		for i, field := range reflect.VisibleFields(value.Type()) {
			switch v := value.FieldByIndex(field.Index); {
			case v.CanInt():
				v.SetInt(int64(i + 1))
			case v.CanUint():
				v.SetUint(uint64(i + 1))
			case v.Kind() == reflect.Bool:
				v.SetBool(true)
			case v.Kind() != reflect.Struct:
				v.Set(reflect.ValueOf(fmt.Sprint(i + 1)).Convert(v.Type()))
			}
		}
		messages = append(messages, m)
	}
	return messages
}

func encode(messages ...Message) (frame []byte) {
	for _, m := range messages {
		frame = Append(frame, m)
	}
	return frame
}

// versionOne is filled() as version 1 first wrote it. Balancers that write it must stay understood.
const versionOne = "0a8d800008011201321a013322013428051282800008011a808000228080002a80800032d080000801820101338a01013492010135980106a00107aa" +
	"010138b2010139ba01023130c201023131c8010cd0010dd8010ee0010fe80101f00101f80101800201880201900201980201a00201a80201b002013a" +
	"8280000801428e800008011002180420052806300738034a86800008011002180352848000080110015ad880000801100218032001820101368a0101" +
	"3792010138980109a0010aaa01023131b201023132ba01023133c201023134c8010fd00110d80111e00112e80101f00101f801018002018802019002" +
	"01980201a00201a80201b0020162848000080110016a8a80000801100218032004280572d080000801820101338a01013492010135980106a00107aa" +
	"010138b2010139ba01023130c201023131c8010cd0010dd8010ee0010fe80101f00101f80101800201880201900201980201a00201a80201b002017a" +
	"85800008011201328201848000080110028a018580000a01311001" +
	"920191800008011201321803200428013001380140019a018e80000801100118032004800106880107a2018880000801100218012001aa018980000a" +
	"0131800103880104b2018280000801"

func TestEveryFieldSurvivesAndKeepsItsNumber(t *testing.T) {
	want := filled()
	stored, _ := hex.DecodeString(versionOne)
	for _, frame := range [][]byte{encode(want...), stored} {
		if got, err := decode(frame); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%x is not read as %x: %v", frame, encode(want...), err)
		}
	}
}

func field(number protowire.Number, value any) []byte {
	if n, ok := value.(int); ok {
		return protowire.AppendVarint(protowire.AppendTag(nil, number, protowire.VarintType), uint64(n))
	}
	return protowire.AppendBytes(protowire.AppendTag(nil, number, protowire.BytesType), fmt.Appendf(nil, "%s", value))
}

func TestKindsAndFieldsOfALaterBuildAreSkipped(t *testing.T) {
	ask := fmt.Sprintf("%s%s%s%s", field(1, 7), field(2, "new"), field(19, 100), field(99, 1))
	got, err := decode(append(field(500, "a new kind"), field(6, ask)...))
	if want := []Message{&Ask{ID: 7, Request: Request{PromptTokens: 100}}}; err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v and %v", got, err)
	}
}

func TestWhatIsMalformedOrTooLargeIsRefused(t *testing.T) {
	for _, c := range []struct {
		frame []byte
		want  string
	}{
		{make([]byte, MaxFrameBytes+1), "over the limit"},
		{field(1, field(2, strings.Repeat("x", MaxNameBytes+1))), "field 2 is over its limit of 512 bytes"},
		{field(6, field(18, make([]byte, 8*MaxCandidates+8))), "field 18 is over"},
		{field(6, field(19, -1)), "field 19 is over"},
		{field(6, field(29, 2)), "field 29 is over"},
		{field(6, field(1, "not a number")), "malformed"},
		{field(6, 1), "malformed"},
		{encode(&Ask{ID: 1 << 40})[:8], "cut short"},
	} {
		if _, err := decode(c.frame); !strings.Contains(fmt.Sprint(err), c.want) {
			t.Errorf("%.20x: got %v, want %q", c.frame, err, c.want)
		}
	}
}

func TestNoMessageIsWrittenThatWouldBeRefused(t *testing.T) {
	huge := make([]byte, MaxFrameBytes)
	name := string(huge)
	request := Request{
		Chain: huge[:prefix.MaxEncodedBytes], TokenChain: huge, Candidates: huge, Model: name, Adapter: name, Tenant: name, Pool: name,
		PromptTokens: -1, MaxOutputTokens: 1 << 62, Waited: 1e5 * time.Hour,
	}
	for _, m := range []Message{&Hold{Request: request}, &Affinity{Data: huge}, &Explained{JSON: huge}} {
		if _, err := decode(encode(m)); err != nil || len(encode(m)) > MaxFrameBytes/2 {
			t.Errorf("%T takes %d bytes, and gives %v", m, len(encode(m)), err)
		}
	}
}

func FuzzDecode(f *testing.F) {
	for _, m := range filled() {
		f.Add(encode(m))
	}
	f.Fuzz(func(t *testing.T, frame []byte) {
		first, _ := decode(frame)
		for _, m := range first {
			if again, err := decode(encode(m)); err != nil || !reflect.DeepEqual(again, []Message{m}) {
				t.Errorf("%+v is written, and read as %+v with %v", m, again, err)
			}
		}
	})
}
