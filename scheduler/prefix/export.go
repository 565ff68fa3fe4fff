package prefix

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
)

// An export is exportMagic, then little-endian words (version, capacity, epoch, the tokens last used in
// each kept epoch, one word per entry), then a CRC-32 of all that. The version must change with the
// layout, and with anything that changes a chain's hashes.
const (
	exportMagic   = "WPAFFIN\n"
	exportVersion = 1
	headerWords   = 3 + epochsKept

	// MaxCapacityTokens is the largest cache that an index models.
	MaxCapacityTokens = 1 << 32
)

// Export serialises the index for a successor process. It holds hashes only, no text.
func (x *TextIndex) Export() []byte {
	le := binary.LittleEndian
	out := le.AppendUint64([]byte(exportMagic), exportVersion)
	out = le.AppendUint64(out, uint64(x.capacity.Load()))
	out = le.AppendUint64(out, uint64(x.epoch.Load()))
	for i := range x.lastUsed {
		out = le.AppendUint64(out, uint64(max(x.lastUsed[i].Load(), 0)))
	}
	for word := range x.table.Load().words {
		out = le.AppendUint64(out, word)
	}
	return le.AppendUint32(out, crc32.ChecksumIEEE(out))
}

// Import merges an export into the index, and takes its capacity. Each block keeps the more recent of
// its two ages, so importing twice or under traffic is harmless. On an error nothing changes.
func (x *TextIndex) Import(data []byte) error {
	le := binary.LittleEndian
	if len(data) < len(exportMagic)+8+4 || string(data[:len(exportMagic)]) != exportMagic {
		return errors.New("not an affinity export")
	}
	body, sum := data[len(exportMagic):len(data)-4], le.Uint32(data[len(data)-4:])
	word := func(i int) uint64 { return le.Uint64(body[8*i:]) }
	if version := word(0); version != exportVersion {
		return fmt.Errorf("affinity export has version %d, and this build reads version %d", version, exportVersion)
	}
	if len(body) < 8*headerWords || len(body)%8 != 0 || crc32.ChecksumIEEE(data[:len(data)-4]) != sum {
		return errors.New("affinity export is truncated or damaged")
	}
	capacity, epoch := word(1), uint32(word(2))
	if capacity < epochsPerCache || capacity > MaxCapacityTokens {
		return fmt.Errorf("affinity export has an impossible cache size of %d tokens", capacity)
	}

	x.SetCapacity(int(capacity))
	t, ownEpoch := x.table.Load(), x.epoch.Load()
	for i := headerWords; i < len(body)/8; i++ {
		entry, entryAge := word(i), age(word(i), epoch)
		slot, own := t.find(entry)
		if entryAge >= epochsKept || slot != nil && age(own, ownEpoch) <= entryAge {
			continue
		}
		if slot == nil {
			slot = victim(t.bucket(entry), ownEpoch)
		}
		slot.Store(entry&^epochMask | uint64((ownEpoch-entryAge)&epochMask))
	}
	for a := range uint32(epochsKept) {
		tokens := int64(min(word(3+int((epoch-a)%epochsKept)), MaxCapacityTokens))
		own := &x.lastUsed[(ownEpoch-a)%epochsKept]
		own.Store(max(own.Load(), tokens))
	}
	x.evict(ownEpoch)
	return nil
}
