# A thin-plate rectifier in front of a text recognizer. docs/text.md explains the options.
name: st_crnn
