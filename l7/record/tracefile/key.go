package tracefile

import (
	"bytes"
	"crypto/aes"
	"crypto/cipher"
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"os"

	"warmpath/assets/textfile"
	"warmpath/scheduler/prefix"
)

// KeySuffix is added to a trace's path to name the file of its key.
const KeySuffix = ".key"

const minSecretBytes = 16

// A Key hides a trace's hashes. The scheduler's have no seed, so whoever had them could test a guess at a prompt.
type Key struct {
	id     string
	cipher cipher.Block
}

// OpenKey reads the key beside a trace, and first makes it if there is none. Keeping it in a file lets
// conversations be followed across restarts, and across balancers that are given the same one.
func OpenKey(trace string) (*Key, error) {
	path := trace + KeySuffix
	if err := createSecret(path); err != nil && !errors.Is(err, fs.ErrExist) {
		return nil, err
	}
	secret, err := textfile.ReadFile(path, 1)
	if err != nil {
		return nil, err
	}
	secret = bytes.TrimSpace(secret)
	if len(secret) < minSecretBytes {
		return nil, fmt.Errorf("%s holds fewer than %d characters; remove it to have a new key made", path, minSecretBytes)
	}
	sum := sha256.Sum256(secret)
	block, err := aes.NewCipher(sum[:aes.BlockSize])
	if err != nil {
		return nil, err
	}
	return &Key{id: hex.EncodeToString(sum[len(sum)-4:]), cipher: block}, nil
}

func createSecret(path string) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	_, err = fmt.Fprintln(file, rand.Text())
	if err := errors.Join(err, file.Close()); err != nil {
		return errors.Join(err, os.Remove(path))
	}
	return nil
}

// Line starts the line of a prompt.
func (k *Key) Line(prompt *prefix.Sample) Line {
	line := Line{Version: Version, KeyID: k.id, PromptBytes: prompt.Bytes, Hashes: make([]byte, 0, len(prompt.Hashes)*hashBytes)}
	var plain, keyed [aes.BlockSize]byte
	for _, hash := range prompt.Hashes {
		binary.BigEndian.PutUint64(plain[:], hash)
		k.cipher.Encrypt(keyed[:], plain[:])
		line.Hashes = append(line.Hashes, keyed[:hashBytes]...)
	}
	return line
}
